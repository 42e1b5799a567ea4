"""Times contenders (our engines and their rivals) on one model, each in a process of its own."""
