"""Priors that see interactions: finding the fields, and learning what a matrix factorisation would."""

import numpy as np
import polars as pl
import pytest
import torch
from rank_work import id_batch, job_on
from sklearn.metrics import roc_auc_score

from benchmarks.inputs.real_sets import RealSet
from benchmarks.low_rank import tuned_factorisation
from clickcross.train.data.fields import Fields
from clickcross.train.optim.priors import fit_main_effects
from clickcross.train.search.interactions import interacting_fields
from clickcross.train.settings import ModelSettings

USERS = 2500
ITEMS = 60
ROWS = 14 * USERS
SIZES = {"user": USERS, "town": 300, "item": ITEMS, "page": 50}


def logs(low_rank=0.0, main=0.0, rows=ROWS):
    """Each field's ids, and each row's true logit. A user determines a town."""
    rng = np.random.default_rng(0)
    ids = {name: rng.integers(size, size=rows, dtype=np.int32) for name, size in SIZES.items()}
    ids["town"] = ids["user"] % 300
    tastes = rng.normal(size=(USERS, 2)) + rng.normal(size=(300, 2))[np.arange(USERS) % 300]
    logits = low_rank * (tastes[ids["user"]] * rng.normal(size=(ITEMS, 2))[ids["item"]]).sum(1)
    return ids, logits + main * sum(rng.normal(size=size)[ids[name]] for name, size in SIZES.items())


def clicks_of(logits):
    return np.random.default_rng(1).logistic(size=len(logits)) < logits


def found(ids, clicks):
    batch = id_batch(
        Fields(SIZES), torch.tensor(np.stack(list(ids.values()), 1)), torch.tensor(clicks).float()
    )
    return set(interacting_fields(ids, fit_main_effects([batch])[0], 1))


def test_fields_with_no_effect_of_their_own_are_found_and_what_they_determine_is_not():
    ids, logits = logs(low_rank=1)
    assert found(ids, clicks_of(logits)) == {"user", "item"}


def test_main_effects_and_repeated_rows_are_no_interaction():
    ids, logits = logs(main=0.5)
    assert not found(ids, clicks_of(logits))
    again = np.random.default_rng(2).integers(ROWS // 3, size=ROWS)
    assert not found({name: column[again] for name, column in ids.items()}, clicks_of(logits)[again])


@pytest.fixture(scope="module")
def factorised():
    """The test AUC of a tuned matrix factorisation."""
    ids, logits = logs(low_rank=1)
    rows = pl.DataFrame(ids | {"label": clicks_of(logits).astype(int)})
    return tuned_factorisation(RealSet(rows[: 12 * USERS], rows[12 * USERS :], "label"))


@pytest.mark.parametrize(("name", "gap"), [("fm", 0.01), ("deepfm", 0.01), ("ipnn", 0.04)])
def test_models_match_a_factorisation_at_12_rows_a_user(factorised, tmp_path, name, gap):
    ids, logits = logs(low_rank=1)
    del ids["town"]
    clicks = clicks_of(logits)
    fields = Fields({name: SIZES[name] for name in ids})
    model = ModelSettings(name=name, hidden=[16], dropout=0.2)
    _, network = job_on(tmp_path, fields, ids, clicks, 12 * USERS, model)
    unseen = slice(12 * USERS, None)
    batch = id_batch(fields, torch.tensor(np.stack(list(ids.values()), 1))[unseen], torch.zeros(2 * USERS))
    assert factorised > 0.75
    assert roc_auc_score(clicks[unseen], network(batch.features).detach()) > factorised - gap
