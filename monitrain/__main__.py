import sys

from monitrain.cli.app import run

if __name__ == "__main__":
    sys.exit(run())
