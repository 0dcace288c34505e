import json

from tests.support import start_python

WRITES = """
import json, os, sys
import tensorflow as tf
from monitrain._tf.writes import before_writes

os.chdir(sys.argv[1])
seen = []
before_writes(lambda path, kind: seen.append([path.split("/")[0], kind, os.path.isfile(path)]))
tf.train.Checkpoint(v=tf.Variable(1.0)).write("eager/ckpt")
tf.summary.create_file_writer("v2").close()
tf.io.TFRecordWriter("records").close()
tf.io.write_graph(tf.Graph(), "graph", "graph.pbtxt")
tf.io.gfile.rmtree("graph")
with tf.Graph().as_default(), tf.compat.v1.Session() as sess:
    sess.run(tf.Variable(1.0).initializer)
    tf.compat.v1.train.Saver(tf.compat.v1.global_variables()).save(sess, save_path="saver/ckpt")
    tf.compat.v1.summary.FileWriter("v1").close()
print(json.dumps([[name, kind] for name, kind, too_late in seen if not too_late]))
"""


def test_each_way_of_writing_is_told_of_first(tmp_path):
    output, errors = start_python(WRITES, tmp_path).communicate()
    assert output, errors
    seen = {tuple(each) for each in json.loads(output)}
    assert {name for name, kind in seen if kind == "checkpoints"} == {"eager", "saver"}
    assert {name for name, kind in seen if kind == "events"} == {"v1", "v2"}
    assert {("records", "file"), ("graph", "file"), ("graph", "tree")} <= seen
