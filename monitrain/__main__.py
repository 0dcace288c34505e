import sys

from monitrain.cli import run

if __name__ == "__main__":
    sys.exit(run())
