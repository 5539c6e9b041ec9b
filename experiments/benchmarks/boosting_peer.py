"""CatBoost or LightGBM on one table, as a practitioner runs them with no tuning. Prints the predictions as JSON."""

import json
import sys
import time
from typing import Any

import catboost
import lightgbm
import pandas as pd

WIDE = 500  # columns, from which CatBoost's 254 borders take many minutes


def fit_catboost(x: Any, y: Any, is_number: bool) -> Any:
    family = catboost.CatBoostRegressor if is_number else catboost.CatBoostClassifier
    borders = {"border_count": 64} if x.shape[1] > WIDE else {}
    categories = list(x.select_dtypes("category"))
    return family(verbose=0, allow_writing_files=False, cat_features=categories, **borders).fit(x, y)


def fit_lightgbm(x: Any, y: Any, is_number: bool) -> Any:
    """The number of trees is found on a fifth of the rows, and then all rows train."""
    family = lightgbm.LGBMRegressor if is_number else lightgbm.LGBMClassifier
    is_held = x.index % 5 == 0
    trial = family(learning_rate=0.05, n_estimators=3000, verbose=-1)
    stop = lightgbm.early_stopping(50, verbose=False)
    trial.fit(x[~is_held], y[~is_held], eval_set=[(x[is_held], y[is_held])], callbacks=[stop])
    return family(learning_rate=0.05, n_estimators=trial.best_iteration_, verbose=-1).fit(x, y)


peer, train_path, test_path, label, objective = sys.argv[1:]
start = time.process_time()
train = pd.read_csv(train_path).sample(frac=1, random_state=0)
table = pd.concat([train, pd.read_csv(test_path)], ignore_index=True)
labels = table.pop(label)
table.columns = [f"column{number}" for number in range(table.shape[1])]  # LightGBM refuses some characters
for name in table.select_dtypes(exclude="number"):
    dates = pd.to_datetime(table[name], format="ISO8601", errors="coerce")
    table[name] = (
        dates.astype("int64") if dates.notna().all() else table[name].fillna("").astype(str).astype("category")
    )
is_number = objective == "regression"
fit = {"catboost": fit_catboost, "lightgbm": fit_lightgbm}[peer]
model = fit(table[: len(train)], (labels if is_number else labels.astype(str))[: len(train)], is_number)
test = table[len(train) :]
if is_number:
    predictions = model.predict(test).tolist()
else:
    predictions = [dict(zip(model.classes_, row, strict=True)) for row in model.predict_proba(test).tolist()]
print(json.dumps({"predictions": predictions, "cpu_seconds": time.process_time() - start}))
