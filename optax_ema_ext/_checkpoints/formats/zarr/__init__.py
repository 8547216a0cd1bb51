"""The arrays in which Orbax and Levanter store their leaves."""
