"""Finding an average in an optimizer's state, reading it and changing it."""
