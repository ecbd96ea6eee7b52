import pytest

from workbench.envs.adapter import SideChannel


class Listener:
    def __init__(self):
        self.heard = []

    def on_received(self, side_channel, key, value):
        self.heard.append((key, value))


def test_observers_hear_their_keys_once():
    channel, everything, some = SideChannel(), Listener(), Listener()
    for observer, key in [(everything, None), (everything, "a"), (some, "a"), (some, "a"), (some, "b")]:
        channel.register(observer, key)
    for key in "abc":
        channel.send(key, 1)
    assert everything.heard == [("a", 1), ("b", 1), ("c", 1)]
    assert some.heard == [("a", 1), ("b", 1)]

    channel.unregister(everything)
    channel.unregister(some, "a")
    for key in "abc":
        channel.send(key, 2)
    assert (everything.heard[3:], some.heard[2:]) == ([], [("b", 2)])


def test_values_are_stored_only_when_asked():
    channel, listener = SideChannel(), Listener()
    channel.register(listener)
    channel.send("a", 1)
    channel.send("b", 2, store_local=True)
    channel.store("c", 3)
    assert [channel.get("a"), channel.get("a", 0), channel.get("b"), channel.get("c")] == [None, 0, 2, 3]
    assert listener.heard == [("a", 1), ("b", 2)]


def test_an_observer_may_use_the_channel_while_it_is_told():
    class Reply:
        def on_received(self, side_channel, key, value):
            side_channel.unregister(self)
            side_channel.send("answer", value + 1, store_local=True)

    channel = SideChannel()
    channel.register(Reply())
    channel.send("question", 1)
    assert channel.get("answer") == 2


def test_an_observer_needs_on_received():
    with pytest.raises(TypeError, match="on_received"):
        SideChannel().register(print)
