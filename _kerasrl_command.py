"""The `kerasrl` command. It stands outside the package, whose import would load TensorFlow before it is quiet."""

import os


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from kerasrl.commands.main import main as run

    run()
