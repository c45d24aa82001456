"""The order within groups, and calibration, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

import sparseloom as sl
from trainer_support import layer


@pytest.mark.parametrize("label", ["clicked", "weight"])
def test_metrics_within_groups(project, label):
    """The score follows from the item alone, so there are many ties."""
    project.config["data"].update(group="user", label=label)
    project.config["model"] = [layer("score", "linear", "item", units=1)]
    project.config["loss"] = "binary_cross_entropy" if label == "clicked" else "mean_squared_error"
    rows = pd.DataFrame(project.test_rows)
    rows.loc[:9, "user"] = ""
    rows.loc[rows["user"] == "u1", label] = 1
    rows.to_csv("test.csv", index=False)
    metrics = project.train(monitor="group_ndcg")["test"]

    rows["score"] = sl.load("run").predict("test.csv").numpy().round(5)
    groups = [own for user, own in rows.groupby("user") if user and own[label].nunique() > 1]
    ndcg = np.mean([ndcg_score([own[label]], [own["score"]]) for own in groups])
    assert metrics["group_ndcg"] == pytest.approx(ndcg)
    if label == "clicked":
        auc = np.mean([roc_auc_score(own[label], own["score"]) for own in groups])
        assert metrics["group_auc"] == pytest.approx(auc)
        assert metrics["calibration"] == pytest.approx(
            rows["score"].mean() / rows[label].mean(), abs=1e-4
        )
