"""Small data sets, and what the executable makes of them."""

import csv
import io
import json

from sparseloom.__main__ import main


def to_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


class Workspace:
    """The current folder, with files and a config that reads `data.csv` there."""

    def __init__(self, folder, capture, device):
        self.folder = folder
        self.capture = capture
        self.device = device
        self.stderr = ""

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def run(self, *arguments, status=0):
        returned = main(list(map(str, arguments)))
        stdout, self.stderr = self.capture.readouterr()
        assert returned == status, self.stderr
        return stdout

    def init(self, frame, *flags, status=0):
        """The config for the label y, or the message if `status` is not 0."""
        frame.to_csv("data.csv", index=False)
        stdout = self.run("init", "data.csv", "--label", "y", *flags, status=status)
        return json.loads(stdout) if status == 0 else self.stderr

    def train(self, config, *flags, run="run"):
        """The metrics. `config` is a dict or a file."""
        if isinstance(config, dict):
            config = self.write("config.json", json.dumps(config))
        return json.loads(self.run("train", config, "--out", run, *flags))

    def configure(self, features, tables=None, loss="binary_cross_entropy", **data):
        names = {feature["table"] for feature in features.values() if "table" in feature}
        config = {
            "data": {"train": "data.csv", "label": "y", **data},
            "tables": {name: {"dim": 2, **(tables or {}).get(name, {})} for name in sorted(names)},
            "features": features,
            "model": [
                {"name": "joined", "type": "concat", "inputs": list(features)},
                {"name": "score", "type": "mlp", "inputs": ["joined"], "units": [1]},
            ],
            "loss": loss,
            "optimizer": {"type": "adam", "learning_rate": 0.05},
            "train": {"epochs": 2, "batch_size": 4, "device": str(self.device)},
        }
        return self.write("config.json", json.dumps(config))

    def preview(self, features, **settings):
        """The rows as the model sees them."""
        output = self.run("preview", self.configure(features, **settings), "--rows", 10**6)
        return [json.loads(line) for line in output.splitlines()]

    def values(self, feature, **settings):
        """The values of one feature, called x."""
        return [row["features"]["x"] for row in self.preview({"x": feature}, **settings)]

    def refusal(self, features, **settings):
        self.run("preview", self.configure(features, **settings), status=2)
        return self.stderr
