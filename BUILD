# The Python packages in pyproject.toml come from the interpreter's environment.
load("@rules_python//python:defs.bzl", "py_library", "py_test")

licenses(["notice"])

exports_files(["LICENSE"])

py_library(
    name = "optax_ema_ext_lib",
    srcs = glob(["optax_ema_ext/**/*.py"]),
    data = ["optax_ema_ext/py.typed"],
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(
        ["tests/**/*.py"],
        exclude = ["tests/**/*_test.py"],
    ),
    data = [
        "CHANGELOG.md",
        "README.md",
        "pyproject.toml",
    ] + glob([
        "docs/*.md",
        "tests/data/**",
    ]),
    deps = [":optax_ema_ext_lib"],
)

[
    py_test(
        name = path[len("tests/"):-len(".py")].replace("/", "_"),
        timeout = "long",
        srcs = [path],
        main = path,
        deps = [
            ":optax_ema_ext_lib",
            ":test_support",
        ],
    )
    for path in glob(["tests/**/*_test.py"])
]
