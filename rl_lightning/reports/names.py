"""What the numbers mean in Gymnasium's classic tasks, for the labels of a figure."""

from collections.abc import Sequence
from typing import NamedTuple


class Names(NamedTuple):
    observations: Sequence[str] = ()
    actions: Sequence[str] = ()
    dims: tuple[int, int] = (0, 1)
    """The two dimensions that say most about a policy."""


_CAR = ("Position", "Velocity")
_LANDER = (
    "Horizontal position", "Height", "Horizontal velocity", "Vertical velocity", "Angle (rad)",
    "Angular velocity", "Left leg down", "Right leg down",
)  # fmt: skip

KNOWN = {
    "CartPole": Names(
        ("Cart position (m)", "Cart velocity (m/s)", "Pole angle (rad)",
         "Pole angular velocity (rad/s)"),
        ("push left", "push right"),
        (2, 3),
    ),
    "MountainCar": Names(_CAR, ("push left", "coast", "push right")),
    "MountainCarContinuous": Names(_CAR, ("force",)),
    "Pendulum": Names(("cos θ", "sin θ", "Angular velocity (rad/s)"), ("torque",), (1, 2)),
    "Acrobot": Names(
        ("cos θ₁", "sin θ₁", "cos θ₂", "sin θ₂", "Angular velocity of θ₁ (rad/s)",
         "Angular velocity of θ₂ (rad/s)"),
        ("torque −1", "no torque", "torque +1"),
        (4, 5),
    ),
    "LunarLander": Names(_LANDER, ("idle", "left engine", "main engine", "right engine"), (4, 5)),
    "LunarLanderContinuous": Names(_LANDER, ("main engine", "side engines"), (4, 5)),
    "Blackjack": Names(("Player's sum", "Dealer's card", "Usable ace"), ("stick", "hit")),
}  # fmt: skip
