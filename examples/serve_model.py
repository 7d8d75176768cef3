"""Serves a classifier of handwritten digits from an actor, and kills the actor's pilot half way.

The model is trained once and loaded once for each pilot. No call is lost. It needs scikit-learn.
"""

import os
import signal

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

import pilot


@pilot.task
def train(images, labels):
    return SVC(gamma=0.001).fit(images, labels)


@pilot.actor(name="digits")
class Classifier:
    def __init__(self, model):
        self.model = model

    def predict(self, image):
        return int(self.model.predict([image])[0])


def main():
    images, unseen, labels, expected = train_test_split(*load_digits(return_X_y=True), random_state=0)
    half = len(unseen) // 2
    with pilot.Session() as session:
        manager = pilot.UnitManager(session)
        manager.add_pilots(pilot.PilotManager(session).submit_pilots([{"cores": 1}, {"cores": 1}]))

        classifier = Classifier.start(train.distribute(images, labels))
        calls = classifier.predict.map(unseen[:half])
        calls[0].wait()
        (doomed,) = (each for each in session.status()["pilots"] if each["uid"] == calls[0].pilot_id)
        os.kill(doomed["agents"][0]["pid"], signal.SIGKILL)
        calls += manager.get_actor("digits").predict.map(unseen[half:])

        right = sum(call.result() == digit for call, digit in zip(calls, expected, strict=True))
        print(f"{right} of {len(calls)} digits are right")
        print(f"served by {len({call.pilot_id for call in calls})} pilots")
        print(f"loaded {len(classifier.replicas[0].attempts)} times")


if __name__ == "__main__":
    main()
