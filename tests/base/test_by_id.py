import random

import pytest

from seawall.base.by_id import ById


def test_it_agrees_with_a_dictionary():
    for seed in range(200):
        rng, table, model, last = random.Random(seed), ById(), {}, 0
        for _ in range(200):
            if model and rng.random() < rng.choice([0.2, 0.7]):
                id = rng.choice(list(model))
                table.remove(id)
                del model[id]
                with pytest.raises(KeyError):
                    table.remove(id)
            else:
                last += rng.randint(1, 3)
                table.add(last, model.setdefault(last, object()))
            after, most = rng.randint(0, last + 1), rng.randint(1, 5)
            assert table.after(after, most) == [item for id, item in model.items() if id > after][:most], seed
            assert (table.values(), len(table), bool(table)) == ([*model.values()], len(model), bool(model)), seed
