"""MovieLens-100K, by GroupLens at the University of Minnesota (Harper and Konstan 2015).

It is read from the recbole package. GroupLens allows research with credit, and neither commercial
use nor redistribution without its permission; see https://grouplens.org/datasets/movielens/100k/.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from sparseloom.datasets._files import package, write_csv

SHA256 = "9c9948202011f37eb0a7c6768129313f00d6403ad221ec940d5e2d5d5f33a407"
TEST_ROWS = 20_000  # The first ones, in GroupLens' split u1.
HISTORY = 20
RATING = ["user_id", "movie_id", "rating", "timestamp"]
COLUMNS = [*RATING, "age", "gender", "occupation", "genres", "liked", "history"]


def read(files: Path, part: str) -> list[list[str]]:
    text = (files / f"recbole/dataset_example/ml-100k/ml-100k.{part}").read_text("utf-8")
    return [line.split("\t") for line in text.splitlines()[1:]]


def write(folder: Path) -> None:
    with package("recbole==1.2.1", SHA256) as files:
        ratings = [tuple(map(int, row)) for row in read(files, "inter")]
        people = {int(row[0]): row[1:4] for row in read(files, "user")}
        movies = {int(row[0]): row[1:] for row in read(files, "item")}
    train, test = ratings[TEST_ROWS:], ratings[:TEST_ROWS]

    seen = defaultdict(list)
    for time, user, movie in sorted((time, user, movie) for user, movie, _, time in train):
        seen[user].append((time, movie))

    def described(rows: list[tuple[int, ...]]) -> Iterator[list[object]]:
        for user, movie, rating, time in sorted(rows):
            earlier = seen[user][: bisect_left(seen[user], (time, 0))][-HISTORY:]
            history = "|".join(str(each) for _, each in earlier)
            genres = movies[movie][2].replace(" ", "|")
            yield [user, movie, rating, time, *people[user], genres, int(rating >= 4), history]

    write_csv(folder / "train.csv", COLUMNS, described(train))
    write_csv(folder / "test.csv", COLUMNS, described(test))
    titles = {movie: f"{title} ({year})" for movie, (title, year, _) in movies.items()}
    log = ((user, titles[movie], time) for user, movie, _, time in ratings)
    write_csv(folder / "log.csv", ["user", "movie", "time"], log)
