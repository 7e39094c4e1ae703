"""The table that keeps one live object for each key."""

import weakref

from partita.utils.interning import InternTable


class Item:
    pass


class CollidingKey(int):
    def __hash__(self):
        return 7


def test_colliding_keys_survive_the_removal_of_dead_entries():
    table = InternTable()
    items = {number: table.get_or_create(CollidingKey(number), Item) for number in range(4)}
    assert len(set(items.values())) == 4
    del items[0], items[2]
    for number in range(5000):
        table.get_or_create(("temporary", number), Item)
    assert [table.get(CollidingKey(number)) for number in range(4)] == [*map(items.get, range(4))]
    assert table.get_or_create(CollidingKey(3), Item) is items[3]
    assert len(table._slots) < 2000


def test_key_is_freed_with_its_object():
    table, key = InternTable(), Item()
    reference, item = weakref.ref(key), table.get_or_create(key, Item)
    del key
    assert reference() is not None
    del item
    assert reference() is None
