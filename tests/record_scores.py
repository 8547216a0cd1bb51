"""Records what real evaluation tools print, for scores_test.py.

Run it with `make score-samples`. Each tool scores distilgpt2, or a fixed translation,
on a few made-up examples. The expected numbers come from each tool's own results, and
not from its printed text.
"""

import json
import pathlib
import subprocess
import sys
import tempfile

import sacrebleu

DATA = pathlib.Path(__file__).parent / "data/scores.json"
MODEL = "distilbert/distilgpt2"
BIN = pathlib.Path(sys.executable).parent
REFERENCES = [
    "The dog bit the man.",
    "It was not unexpected.",
    "The man bit him first.",
]
OUTPUTS = [
    "The dog bit the man.",
    "It wasn't surprising.",
    "The man had just bitten him.",
]
TRAINER = f"""
import json, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("{MODEL}")
tokens = torch.randint(1000, (8, 16), generator=torch.manual_seed(0))
data = [dict(input_ids=x, labels=x) for x in tokens]
options = transformers.TrainingArguments(
    "out", max_steps=2, logging_steps=1, save_strategy="no", report_to=[]
)
trainer = transformers.Trainer(model, options, train_dataset=data, eval_dataset=data)
trainer.train()
metrics = trainer.evaluate()
json.dump(metrics, open("metrics.json", "w"))
print("FORM")
print(metrics)
print("FORM")
trainer.log_metrics("eval", metrics)
"""
QUESTIONS = {
    "colours": [
        ("The sky is", "blue", "a very deep shade of green"),
        ("Fresh grass is", "green", "red"),
        ("A ripe banana is", "yellow", "a"),
    ],
    "animals": [
        ("A dog says", "woof", "that"),
        ("Cats like to chase", "mice", "refrigerators"),
        ("Cows give us", "milk", "a"),
        ("Bees make", "honey", "it"),
    ],
    "cities": [
        ("The capital of France is", "Paris", "Ulaanbaatar"),
        ("The capital of Japan is", "Tokyo", "Bratislava"),
        ("The capital of Peru is", "Lima", "the"),
        ("The capital of Italy is", "Rome", "Reykjavik"),
        ("The capital of Spain is", "Madrid", "Ouagadougou"),
    ],
}


def printed(folder, *command):
    result = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True)
    return result.stdout.decode()


def of_sacrebleu(folder):
    (folder / "ref").write_text("\n".join(REFERENCES) + "\n")
    (folder / "out").write_text("\n".join(OUTPUTS) + "\n")
    command = BIN / "sacrebleu", "ref", "-i", "out", "-w", "4"
    three = "-m", "bleu", "chrf", "ter"
    metrics = {
        "bleu": sacrebleu.corpus_bleu,
        "chrf": sacrebleu.corpus_chrf,
        "ter": sacrebleu.corpus_ter,
    }
    return {
        "printed": {
            "one": printed(folder, *command),
            "three": printed(folder, *command, *three),
            "text": printed(folder, *command, *three, "-f", "text"),
            "bare": printed(folder, *command, "-b"),
        },
        "numbers": {k: x(OUTPUTS, [REFERENCES]).score for k, x in metrics.items()},
    }


def of_the_trainer(folder):
    log, returned, table = printed(folder, sys.executable, "-c", TRAINER).split(
        "FORM\n"
    )
    return {
        "printed": {"log": log, "returned": log + returned, "table": table},
        "numbers": json.loads((folder / "metrics.json").read_text()),
    }


def of_lm_eval(folder):
    metrics = [{"metric": name} for name in ("acc", "acc_norm")]
    configs = {
        "nature": {"group": "nature", "task": ["colours", "animals"]},
        "quiz": {"group": "quiz", "task": ["nature", "cities"]},
    }
    for config in configs.values():
        config["aggregate_metric_list"] = [{"metric": "acc", "weight_by_size": True}]
    for task, questions in QUESTIONS.items():
        rows = [{"text": text, "choices": choices} for text, *choices in questions]
        (folder / f"{task}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        configs[task] = {
            "task": task,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": f"{task}.jsonl"}},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "text",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "metric_list": metrics,
            "metadata": {"version": 1.0},
        }
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(json.dumps(config))
    command = BIN / "lm_eval", "--model=hf", f"--model_args=pretrained={MODEL}"
    command += "--device=cpu", "--include_path=.", "--output_path=results"
    table = printed(folder, *command, "--tasks=quiz")
    (path,) = folder.glob("results/**/results*.json")
    results = json.loads(path.read_text())["results"]
    return {
        "printed": {
            "groups": table,
            "one": printed(folder, *command, "--tasks=cities"),
            "json": json.dumps({"results": results}, indent=2),
        },
        "numbers": {task: x["acc,none"] for task, x in results.items()},
    }


if __name__ == "__main__":
    tools = {
        "sacrebleu": of_sacrebleu,
        "trainer": of_the_trainer,
        "lm_eval": of_lm_eval,
    }
    samples = {}
    for tool, record in tools.items():
        with tempfile.TemporaryDirectory() as name:
            samples[tool] = record(pathlib.Path(name))
    DATA.write_text(json.dumps(samples, indent=1, ensure_ascii=False) + "\n")
