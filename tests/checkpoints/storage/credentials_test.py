"""TensorStore gets the settings that fsspec has, or the command says why it cannot."""

import json
import os
import pathlib
import sys
from unittest import mock

import numpy as np
from absl.testing import absltest

from tests import bucket, commands, common, stored

P = pathlib.Path
KEYS = "aws_access_key_id=a\naws_secret_access_key=b\n"
SSO = (
    "sso_start_url=http://127.0.0.1/start\nsso_region=us-east-1\n"
    "sso_account_id=1\nsso_role_name=reader\n"
)


class CredentialsTest(commands.FolderTestCase):
    """The clients read their settings once, so each case has a process of its own."""

    def upload(self, scheme):
        self.server, url = bucket.fresh(scheme)
        self.addCleanup(self.server.reset)
        stored.run(P.cwd() / "run", "safetensors", {n: stored.level(n) for n in (1, 3)})
        return self.server.upload(P("run"), f"{url}/run")

    def use_profile(self, settings):
        P("config").write_text(f"[default]\n{settings}")
        self.enter_context(mock.patch.dict(os.environ, AWS_CONFIG_FILE="config"))
        del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]

    def errors_of(self, run):
        with commands.started("average", run, "--last=2", "--output=out") as child:
            return child.communicate(timeout=120)[1]

    def assert_averages(self, run):
        self.assertNotIn("optax-ema:", self.errors_of(run))
        np.testing.assert_equal(stored.read("out"), stored.level(2))

    def spec_of(self, url):
        """It makes no request."""
        code = (
            "import json; from optax_ema_ext._checkpoints.storage import _buckets; "
            f"print(json.dumps(_buckets.kvstore_spec({url!r})))"
        )
        return json.loads(common.run(sys.executable, "-c", code).stdout)

    def test_an_sso_profile_is_refused_before_any_request(self):
        run = self.upload("s3")
        self.use_profile(SSO)
        self.server.reset()
        advice = r"\Aoptax-ema: .*come from 'sso'.*export-credentials.*\n\Z"
        self.assertRegex(self.errors_of(run), advice)
        self.assertEqual(self.server.counts["requests"], 0)
        self.assertFalse(P("out").exists())

    def test_the_credential_process_that_it_advises_works(self):
        run = self.upload("s3")
        keys = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b"}
        P("keys.json").write_text(json.dumps(keys))
        self.use_profile("credential_process=cat keys.json\n")
        self.assert_averages(run)

    def test_requester_pays_on_s3_is_refused_before_any_request(self):
        run = self.upload("s3")
        self.server.reset()
        self.enter_context(mock.patch.dict(os.environ, FSSPEC_S3_REQUESTER_PAYS="1"))
        self.assertRegex(self.errors_of(run), "requester pays. Copy the run with")
        self.assertEqual(self.server.counts["requests"], 0)

    def test_the_requester_pays_for_every_request_to_google(self):
        run = self.upload("gs")
        self.server.fault = lambda _, url: None if "userProject=lab" in url else 400
        self.enter_context(mock.patch.dict(os.environ, FSSPEC_GS_REQUESTER_PAYS="lab"))
        self.assert_averages(run)

    def test_virtual_hosting(self):
        bucket.fresh("s3")
        self.use_profile(f"{KEYS}s3=\n  addressing_style=virtual\n")
        os.environ["AWS_ENDPOINT_URL_S3"] = "http://localhost:9"
        spec = self.spec_of("s3://runs/a")
        place = spec["endpoint"], spec["bucket"], spec["path"]
        self.assertEqual(place, ("http://runs.localhost:9", "", "a/"))

    def test_govcloud_keeps_its_endpoint_and_its_region(self):
        bucket.fresh("s3")
        self.use_profile(f"{KEYS}region=us-gov-west-1\n")
        del os.environ["AWS_ENDPOINT_URL_S3"]
        spec = self.spec_of("s3://runs/a")
        self.assertEqual(spec["aws_region"], "us-gov-west-1")
        self.assertEqual(spec["endpoint"], "https://s3.us-gov-west-1.amazonaws.com")

    def test_a_read_that_google_refuses_names_the_credentials_that_cannot_work(self):
        run = self.upload("gs")
        self.server.fault = lambda _, url: 401 if "alt=media" in url else None
        self.assert_fails("federated or impersonated.*gcloud auth", run, "--last=2")


if __name__ == "__main__":
    absltest.main()
