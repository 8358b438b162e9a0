from snugfit.data.load import DataLoader


def epoch(order, index):
    first = index * order.steps_per_epoch + 1
    return [order.rows(step) for step in range(first, first + order.steps_per_epoch)]


def test_an_epoch_visits_each_row_once_and_keeps_its_short_batch():
    order = DataLoader(range(10), batch_size=4, seed=0)
    for batches in (epoch(order, 0), epoch(order, 1)):
        assert [len(batch) for batch in batches] == [4, 4, 2]
        assert sorted(row for batch in batches for row in batch) == list(range(10))


def test_every_seed_and_epoch_has_its_own_shuffle():
    shuffles = {
        tuple(DataLoader(range(30), 30, seed).rows(step)) for seed in (0, 1) for step in (1, 2)
    }
    assert len(shuffles) == 4


def test_a_resumed_run_sees_the_same_rows():
    order = DataLoader(range(10), 4, seed=3)
    uninterrupted = [order.rows(step) for step in range(1, 31)]
    assert [
        DataLoader(range(10), 4, seed=3).rows(step) for step in range(30, 0, -1)
    ] == uninterrupted[::-1]


def test_changing_a_batch_does_not_change_the_order():
    order = DataLoader(range(3), 8, seed=0)
    order.rows(1).clear()
    assert sorted(order.rows(1)) == [0, 1, 2]
