"""Generated data: a month of advertisements that were shown, and whether they were clicked.

No real person or site is in it.
"""

from pathlib import Path

import numpy as np

from sparseloom.datasets._files import write_csv

ROWS, LATEST_ROWS = 44_000, 4_000
USERS, ADS, SITES = 3_000, 300, 60
TOPICS = np.array(["books", "cars", "food", "games", "music", "sport", "travel", "work"])
DEVICES = np.array(["phone", "tablet", "desktop"])


def write(folder: Path) -> None:
    random = np.random.default_rng(0)
    user, ad, site = ((n * random.random(ROWS) ** 2).astype(int) for n in (USERS, ADS, SITES))
    device = random.choice(len(DEVICES), ROWS, p=[0.6, 0.1, 0.3])
    position = random.integers(1, 6, ROWS)
    seconds = np.sort(random.integers(30 * 24 * 3600, size=ROWS))
    likes = random.random((USERS, len(TOPICS))) < 0.25
    topic = random.integers(len(TOPICS), size=ADS)[ad]
    ages = [age if age < 70 else None for age in random.integers(18, 80, USERS)]

    logits = -2 + 1.8 * likes[user, topic] - 0.3 * (position - 1) + 0.4 * (device == 0)
    logits += random.normal(0, 0.7, ADS)[ad] + random.normal(0, 0.5, SITES)[site]
    columns = {
        "time": np.datetime64("2025-03-01T00:00:00") + seconds,
        "user": [f"u{each}" for each in user],
        "age": [ages[each] for each in user],
        "interests": ["|".join(TOPICS[likes[each]]) for each in user],
        "ad": [f"ad{each}" for each in ad],
        "topic": TOPICS[topic],
        "site": [f"site{each}" for each in site],
        "device": DEVICES[device],
        "position": position,
        "clicked": (random.logistic(size=ROWS) < logits).astype(int),
    }
    rows = list(zip(*columns.values(), strict=True))
    write_csv(folder / "train.csv", list(columns), rows[:-LATEST_ROWS])
    write_csv(folder / "test.csv", list(columns), rows[-LATEST_ROWS:])
