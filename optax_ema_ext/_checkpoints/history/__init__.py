"""The history of a run: stored means of checkpoints that the trainer deletes.

`_looking` sees what is in the run, `_deciding` says what follows from that, and
`_updating` does it, through `_folder`. `_reading` opens a history for an average.

A step *enters* the history when it is stored as a mean. A step is *left out* if it
never enters. After a rollback, the saves that the trainer went back from are
*abandoned*, and the means that hold them are *set aside*.
"""
