import pytest
from soak.flatness import Sample, growth_in


def samples(memory=lambda _: 50, descriptors=lambda _: 20):
    return [Sample(memory(number), descriptors(number)) for number in range(360)]


@pytest.mark.parametrize("memory", [lambda n: 20 + min(n, 100), lambda n: 50 + 40 * (n % 7 == 0), lambda n: 90 - n / 9])
def test_warming_up_bursts_and_shrinking_are_flat(memory):
    assert list(growth_in("gateway", samples(memory))) == []


def test_a_slow_leak_of_either_kind_is_named():
    found = list(growth_in("gateway", samples(lambda n: 50 + n / 60, lambda n: 20 + n // 30)))
    assert found == ["gateway grew from 52.5 to 55.5 MiB", "gateway went from 24 to 30 descriptors"]
