"""The paper's tables for our models, and their speed at equal accuracy."""
