"""The history of a run: stored means of checkpoints that the trainer deletes.

`_looking` sees what is in the run, `_deciding` says what follows from that, and
`_updating` does it, through `_folder`. `_reading` opens a history for an average.
"""
