"""`python -m optax_ema_ext` is the `optax-ema` command."""

from optax_ema_ext import _cli

if __name__ == "__main__":
    _cli.run()
