"""Works out which of a file's arrays are fields, and which axis of each is which."""
