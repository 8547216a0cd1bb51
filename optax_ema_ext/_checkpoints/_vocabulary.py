"""Every list of names by which a checkpoint's leaves, files and settings are judged.

Do not add a word to make one input pass. A name is only ever one sign, and where the
signs leave doubt, the user settles it with --include or --exclude.
"""

import re


def _words(pattern: str) -> re.Pattern[str]:
    """Finds one of these words in a name such as "best_loss"."""
    return re.compile(rf"(?<![a-z])({pattern})(?![a-z])", re.IGNORECASE)


# The parts of a model.

# A subtree that holds weights.
HOLDER = re.compile(r"(\w+_)?(params|models?|weights|variables|batch_stats)(_\w+)?")
# A subtree that holds the rest of the model beside it.
MODEL_STATE = re.compile(r"(model_)?state|(\w+_)?batch_stats")
# One of a layer's own arrays.
LAYER_ARRAY = re.compile(
    r"(.*_)?(kernel|bias|weights?|scale|embed\w*|w|b|gamma|beta|offset|mean|var\w*|std)"
    r"(_.*)?|lora.*"
)
# A trained scalar of a loss or of a policy.
LOSS_WEIGHT = re.compile(
    r"logit_(scale|bias)|temperature|log_(alpha|std|sigma|vars?|scale|temp\w*)"
)
COPY_OF_WEIGHTS = _words("ema|swa|avg|averaged?|averaging|target|teacher|slow|shadow")
VARIANCE = re.compile(r"(^|[./_])var(iance)?([./]value)?$")
NORMALIZATION = re.compile(r"norm_stats|(^|/)(un)?normalize_(inputs|targets|outputs)/")
ADAPTER = re.compile("lora|hada_|lokr_", re.IGNORECASE)
ADAPTER_SCALE = re.compile("alpha|lora_alpha|scaling")
# The factor of a LoRA that starts at random values, which training mostly keeps.
RANDOM_FACTOR = re.compile(
    r"(lora[._/]?(a|down|embedding_b)|hada_w1_a)(?![a-z])", re.IGNORECASE
)
QUANTIZATION_SCALE = re.compile("scale|absmax|quant|zero|SCB")
FP8_COLLECTION = "_overwrite_with_gradient"
FP8_HISTORY = "input_amax_history"
FP8_STATE = re.compile(r"(input|kernel|output_grad)_(scale|amax_history)")

# The parts of an optimizer's state.

OPTIMIZER = re.compile(
    r"(\w+_)?(opt|optim|optimi[sz]ers?|tx)(_?states?)?(_\d+|_[a-z]|_gen|_disc)?"
    r"|param_states",
    re.IGNORECASE,
)
# The fields in which optax's and PyTorch's optimizers, and their wrappers, keep arrays.
SLOT = re.compile(
    r"mu|nu(_max)?|trace|momentum(_buffer)?|velocity|[mvngrs]|m[12]|x0|params0|e_[gx]"
    r"|v_(row|col)|(max_)?exp_avg(_sq)?|(grad_)?sum_of_squares|grad(s|_acc|_sum(_sq)?)?"
    r"|acc_grads|previous_gradient|step_sizes|prev_updates|max_dist|init_params"
    r"|projector|ns_coeffs|info|hyperparams|inner_(opt_)?states?"
    r"|(fast|base_optimizer)_state"
)
SLOTS_OF_SETTINGS = "hyperparams", "info"  # These do not repeat the weights.
UNCOUNTED_SLOT = "exp_avg_sq"  # PyTorch's counter beside it is a float.
SCHEDULE_FREE = {"weight_sum", "max_lr", "z"}
# States that are known by their fields alone: ours, L-BFGS's, COCOB's and SAM's.
SIGNATURES = (
    {"ema_step", "ema_average"},
    {"ema_step", "ema_total_error"},
    {"ema_parked", "ema_live"},
    {"posthoc_step", "posthoc_origin"},
    {"diff_params_memory", "weights_memory"},
    {"init_particles", "subgradients"},
    {"adv_state", "steps_since_sync"},
    SCHEDULE_FREE,
)
GRADIENTS = _words(r"grads?|gradients?|accum\w*|momentum|moments?|velocity|fisher")

# The rest of a training state.

COUNTER = re.compile(r"t|(\w+_)?(count|steps?|iter|iterations?)(_\w+)?", re.IGNORECASE)
BOOKKEEPING = _words(
    "loss(es)?|lr|learning_rate|steps?|epochs?|iter|iterations?|iterator|tokens|seen"
    "|best|metrics?|acc|accuracy|history|timer?|seconds|elapsed|dynamic_scale|scaler"
    "|schedule|scheduler|rngs?|replay|grad_norm|flops|config|hparams"
)
REPLAY = _words("replay")
RUNNING_SUM = _words("sums?|summed|totals?|m2")

# Settings, in configs and headers. A path has a "/" before each name.

LORA_SCALE_SETTING = re.compile(
    r"lora_?(alpha|rank|scale|scaling|r)\b|lora.*[./](alpha|rank|scale|scaling|r)$"
    r"|(alpha|rank)_pattern|use_(rslora|dora)|ss_network_(alpha|dim)"
    r"|adapter_config\.json/(r|alpha|projection_prng_key)$",
    re.IGNORECASE,
)
TOKEN_SETTING = re.compile(
    r"/vocabulary$|/added_tokens/|added_tokens(_decoder|\.json)/[^/]*(/content)?$"
    r"|id2label",
    re.IGNORECASE,
)
NORMALIZATION_SETTING = re.compile(
    r"norm_stats|normalizer_processor|image_(mean|std)|normalization_mapping",
    re.IGNORECASE,
)
ARCHITECTURE_SETTING = re.compile(
    r"/(model_type|n_head|num_(attention_|key_value_)?heads|head_dim|hidden_act"
    r"|activation_function|act_fn|attention_head_dim|prediction_type"
    r"|param_scan_axis|fan_in_fan_out)$",
    re.IGNORECASE,
)
# The whole name of a setting that says nothing about the model.
INCIDENTAL_SETTING = re.compile(
    r"(.*_)?(version|revision|commit|(?<!drop_)path|dir|dtype|timestamp|date|hash|loss"
    r"|lr|learning_rate|metrics?|seen|elapsed|(started|finished)(_at)?|session_id)"
    r"|(ss_)?((global|current|train|training|max_train|total|elapsed|wall|save|num)_)?"
    r"(steps?|iter|iteration|epochs?|time|session)"
    r"|use_cache|resume(_from\w*)?|inference_mode|format|is_local|local_files_only",
    re.IGNORECASE,
)

# The files in a checkpoint's folder, in lower case.

CONFIG_FILE = re.compile(r".*(config\w*(\.json|/metadata)|added_tokens\.json)")
TOKENIZER_FILE = re.compile(
    r"tokenizer\.json|vocab\.\w+|merges\.txt|.*\.(model|tiktoken)"
)
# A model cannot run without these, and their mean has no meaning.
STATISTICS_FILE = re.compile(r".*(norm_stats|normalizer_processor).*")
TEXT_FILE = re.compile(r".*\.(py|ipynb|sh|md|txt|json|ya?ml|toml|gin|jinja)")
PICKLE_SUFFIXES = ".bin", ".pt", ".pth", ".ckpt", ".pkl"
WEIGHTS_FILE = re.compile(
    r".*\.(safetensors|msgpack|npz|bin|pt|pth|ckpt|pkl|pickle|h5|hdf5|keras|pb|tflite"
    r"|onnx\w*|ot|gguf|ggml|distcp|eqx|nemo|mlmodel|pdparams|engine|pte)(\.data.*)?"
    r"|.*\.index.*\.json|latest|zero_to_fp32\.py"
)
# The model that a loader takes from a folder, unless it is told otherwise.
DEFAULT_MODEL = re.compile("model|adapter_model|diffusion_pytorch_model|flax_model")
SAME_MODEL = re.compile(r"consolidated(\.\d+)?")  # Mistral's copy of the default one.
PICKLED_MODEL = re.compile(r".*pytorch_model.*\.bin|adapter_model\.bin")
# Such as class_counts.npz or value_head.pt, if they are too small to be the weights.
SMALL_DATA_FILE = re.compile(r"(?!.*model).*\.(npz|pt|pth|pkl)")
TRAINER_FILE = re.compile(
    r"train(er|ing)_state(\.json)?|(scheduler|scaler|sampler|rng_state|random_states"
    r"|training_args|dl_state_dict|dataloader|custom_checkpoint)(_\d+)?"
    r"\.(pt|pth|bin|pkl|safetensors)"
)
UNRELATED_FILE = re.compile(
    r"\..*|events\.out\..*|runs|logs|wandb|(tmp-)?checkpoint-.*"
)
WEIGHTS_FOLDER = re.compile(r"onnx|openvino|coreml|pytorch_model_fsdp.*|global_step\d+")
STEP_FOLDER = re.compile(r"(.*[-_])?(steps?|ckpt|epochs?)[-_=]?\d.*|\d+")

# The entries in a run's folder.

TEMPORARY = re.compile(
    r"^(\.|tmp(\b|_))|\.orbax-checkpoint-tmp"
    r"|\.(tmp|partial|unfinished|replaced|candidate)\b",
    re.IGNORECASE,
)
# What a failed save, or a person, leaves beside a step: "checkpoint-300-tmp".
LEFTOVER = re.compile(r"\d.*[-_.](tmp|temp|bak|backup|old)$", re.IGNORECASE)
ALIAS = re.compile(r"(best|latest|last|final)(\b|_)", re.IGNORECASE)
CHECKPOINT_FILE = re.compile("ckpt|checkpoint|model|weights", re.IGNORECASE)
# The name of a step, and not that of a seed or of a model in a soup.
STEP_NAME = re.compile(r"^\d+(\.|$)|step|iter|epoch|ckpt|checkpoint", re.IGNORECASE)
RUN_FOLDER = re.compile("checkpoints?|ckpts?")
RUN_NOTE = re.compile(r"\w.*\.(txt|json|ya?ml|toml|gin)")
# What stands before a step, and before an epoch, in a checkpoint's name.
STEP_LABEL = re.compile(r"(steps?|iter|iteration)[-_=]?$", re.IGNORECASE)
EPOCH_LABEL = re.compile(r"(\b|_)(e|ep|epochs?)[-_=]?$", re.IGNORECASE)
