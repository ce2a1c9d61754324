from drawbar.data.source import BoundSource, Data


def test_a_tiny_source_with_its_own_order_is_not_asked_for_thousands_of_epochs():
    asked = []

    class Rotating(list):
        def shuffled(self, offsets, seed, epoch):
            asked.append(epoch)
            return (offsets + epoch) % len(self)

    feed = BoundSource("train_data.a", "a", Data(Rotating("ab")), seed=0, training=True)
    assert [index for start in range(0, 60, 3) for index in feed.span(start, 3)[1].tolist()] == [0, 1, 1, 0] * 15
    assert len(asked) < 60
