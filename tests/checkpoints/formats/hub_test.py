"""`hf://` inputs, with the Hub's two calls replaced by a local folder."""

import pathlib
import shutil
import sys
import types
from unittest import mock

import numpy as np
from absl.testing import absltest

import optax_ema_ext as oe
from tests import commands, stored

P = pathlib.Path


def model_info(name, revision, files_metadata):
    top = P("hub", name, revision).resolve(strict=True)
    files = [
        types.SimpleNamespace(rfilename=str(x.relative_to(top)), size=len(data))
        for x, data in commands.files(top).items()
    ]
    return types.SimpleNamespace(siblings=files, sha=revision)


def snapshot_download(name, revision, allow_patterns):
    (folder := P("cache", revision).resolve()).mkdir(parents=True, exist_ok=True)
    for file in allow_patterns:
        shutil.copy(P("hub", name, revision, file), folder)
    return str(folder)


class HubTest(commands.FolderTestCase):
    def setUp(self):
        super().setUp()
        calls = types.SimpleNamespace(
            model_info=model_info, snapshot_download=snapshot_download
        )
        self.enter_context(mock.patch.dict(sys.modules, huggingface_hub=calls))
        for n in (1, 3, 5):
            folder = stored.hugging_face(
                P(f"hub/org/m/step{n}"), stored.level(n), shards=2
            )
            (folder / "pytorch_model.bin").touch()
            stored.hugging_face(folder / "checkpoint-9", stored.level(9))
            stored.file(folder / "model.fp16.safetensors", stored.level(9))

    def test_a_dict_of_revisions_is_a_run_and_only_what_is_used_is_fetched(self):
        run = oe.posthoc.load({n: f"hf://org/m@step{n}" for n in (1, 3, 5)})
        run.export(run.fit(last=2), "out")
        np.testing.assert_equal(stored.read("out"), stored.level(4))
        self.assertEqual(
            {x.parent.name for x in P("cache").rglob("*.*")}, {"step3", "step5"}
        )
        self.assertEqual(
            {x.suffix for x in P("cache").rglob("*.*")}, {".json", ".safetensors"}
        )
        self.assertLen(list(P("cache/step5").rglob("*.safetensors")), 2)
        self.assertIn("0.5  hf://org/m@step3", self.succeeds("info", "out"))

    def test_failures_are_one_line(self):
        self.assert_fails(
            "Could not fetch hf://org/m@typo", "hf://org/m@typo", "--last=1"
        )
        self.assert_fails("Expected hf://ORG/NAME", "hf://org/m/file", "--last=1")
        sys.modules["huggingface_hub"] = None
        self.assert_fails("`hub` extra", "hf://org/m", "--last=1")


if __name__ == "__main__":
    absltest.main()
