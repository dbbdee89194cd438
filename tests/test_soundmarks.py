import pytest

from postnorm import SoundmarkBuilder
from postnorm.data import soundmarks


def rows(split="train", **options):
    return SoundmarkBuilder(**options).load()[split].to_list()


def test_the_default_task():
    data = SoundmarkBuilder().load()
    assert data.num_rows == {"train": 800, "validation": 200, "test": 200}
    letter_of = {name: letter for letter, name in soundmarks.SOUNDMARKS.items()}
    assert (letter_of["eit\u222b"], letter_of["d\u2227blju:"], len(letter_of)) == ("h", "w", 26)
    for row in data["train"]:
        assert [letter_of[name] for name in row["source"].split()] == row["clean_target"].split()
        assert len(row["target"].split()) == 6
    assert len({source for split in data.values() for source in split["source"]}) == 1200


def test_noise_leaves_the_expected_share_right():
    pairs = [
        pair
        for row in rows(num_examples=5000)
        for pair in zip(row["target"][::2], row["clean_target"][::2], strict=True)
    ]
    assert 100 * sum(a == b for a, b in pairs) / len(pairs) == pytest.approx(SoundmarkBuilder().config.ceiling, abs=0.7)


def test_each_parameter_gives_its_own_data(tmp_path):
    assert rows(seed=1) == rows(seed=1, cache_dir=str(tmp_path)) != rows(seed=2)
    assert all(row["target"] == row["clean_target"] for row in rows(probability=1))
    assert {len(row["source"].split()) for row in rows(length=(2, 4))} == {2, 3, 4}
    assert len(rows("test", num_examples=50)) == 10


def test_changed_code_is_not_served_old_data(tmp_path, monkeypatch):
    before = rows()
    (tmp_path / "edited.py").write_text("# another release")
    monkeypatch.setattr(soundmarks, "__file__", str(tmp_path / "edited.py"))
    monkeypatch.setitem(soundmarks.SOUNDMARKS, "a", "ah")
    assert rows() != before


@pytest.mark.parametrize("options", [{"num_examples": 1}, {"length": 0}, {"length": (5, 2)}, {"probability": 1.5}])
def test_bad_parameters_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SoundmarkBuilder(**options)
