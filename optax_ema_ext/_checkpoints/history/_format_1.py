"""Brings a history of format 1, which has no hashes of weights, to the current one."""

from etils import epath

from optax_ema_ext._checkpoints.history import _hashing, _manifest
from optax_ema_ext._checkpoints.history._looking import Survey
from optax_ema_ext._checkpoints.history._manifest import Manifest, Sighting, Watch
from optax_ema_ext._checkpoints.history._points import Mean
from optax_ema_ext._checkpoints.storage import _storage


def upgraded(
    manifest: Manifest, folder: epath.Path, survey: Survey, *, to_store: bool
) -> Manifest:
    """The manifest with a hash for each step whose weights can still be known.

    A step that has not been written since the manifest was is the one that entered. A
    step that has a mean of its own can be compared with that. Any other counts as
    deleted, and its mean stays. Unless the result is `to_store`, stamps stand in for
    the hashes, so that opening an untouched run reads no weights.
    """
    file = _storage.look_up(folder / _manifest.NAME)
    written_at = file.time if file else 0
    is_in_place = manifest.run == str(survey.run)

    def sighting_of(step: int) -> Sighting:
        stamp = survey.sightings[step].stamp
        if not to_store:
            return Sighting(stamp, stamp.digest)
        survey.hash(step)
        return survey.sightings[step]

    untouched = [
        step
        for step in survey.sightings.keys() & manifest.steps
        if is_in_place and survey.sightings[step].stamp.time <= written_at
    ]
    refused = survey.sightings.keys() & manifest.abandoned.keys()
    sightings = {step: sighting_of(step) for step in (*untouched, *refused)}
    hashes = {step: x.weights for step, x in sightings.items() if x.weights}
    weights = {step: hashes[step] for step in hashes.keys() - refused}

    of_means: dict[int, str] = {}  # The hashes of the means that hold one step.
    for name, (step, *others) in manifest.means.items():
        lacks_a_hash = step in survey.sightings and step not in weights
        if not others and (to_store or lacks_a_hash):
            mean = Mean(folder, name, manifest, manifest.options)
            if not mean.is_missing:
                of_means[step] = _hashing.of(mean)
    if any(weights.get(step, x) != x for step, x in of_means.items()):
        weights = {}  # The times have misled, as they do if the history was copied.
    weights |= of_means

    return manifest.replace(
        format=_manifest.FORMAT,
        weights=weights,
        abandoned={step: [hashes[step]] for step in hashes.keys() & refused},
        seen={step: sightings[step] for step in hashes},
        watch=Watch(top=manifest.last, saved_at=written_at, copied_at=written_at),
    )
