"""TensorFlow 1 programs that run unchanged on 1.15, where they wrote recorded.json.

To record again, with TensorFlow 1.15.5: python tests/tf1/programs tests/tf1/recorded.json
"""

import json
import shutil
import sys
import tempfile
import traceback

import behaviour
import estimators
import loops
import tensorflow as tf

results = {}
for module in (loops, estimators, behaviour):
    for program in module.PROGRAMS:
        if sys.argv[2:] and program.__name__ not in sys.argv[2:]:
            continue
        directory = tempfile.mkdtemp()
        tf.keras.backend.clear_session()
        try:
            results[program.__name__] = program(directory)
        except Exception:
            results[program.__name__] = {"failed": traceback.format_exc()}
        shutil.rmtree(directory)
with open(sys.argv[1], "w") as file:
    lines = [
        f"{json.dumps(k)}: {json.dumps(v, default=lambda a: a.tolist())}"
        for k, v in results.items()
    ]
    file.write("{\n" + ",\n".join(lines) + "\n}\n")
