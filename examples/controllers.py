"""Simple controllers for Gymnasium's tasks. Each works, and each leaves room to do better."""

import numpy as np


def mountain_car(observation: np.ndarray) -> int:
    """Pushes the way that the car already rolls."""
    return 2 if observation[1] > 0 else 0


def mountain_car_continuous(observation: np.ndarray) -> list[float]:
    """The same at full throttle, which wastes fuel."""
    return [1.0 if observation[1] > 0 else -1.0]


def lander_continuous(observation: np.ndarray) -> np.ndarray:
    """Stays upright and sinks slowly, but hardly steers towards the pad."""
    _, y, x_speed, y_speed, angle, spin, *legs = observation
    if any(legs):
        return np.zeros(2)
    lean = np.clip(0.5 * x_speed, -0.4, 0.4)
    return np.clip([-3 * y - 10 * y_speed - 0.5, 10 * (angle - lean) + 20 * spin], -1, 1)


def lander(observation: np.ndarray) -> int:
    """Fires the one engine that `lander_continuous` wants most."""
    main, side = lander_continuous(observation)
    if main > max(abs(side), 0.5):
        return 2
    return 0 if abs(side) < 0.9 else 3 if side > 0 else 1


def pendulum(observation: np.ndarray) -> list[float]:
    """Swings up on half the torque that it has, and catches the pole late."""
    cos, sin, spin = observation
    if cos > 0.9:
        return [float(np.clip(-10 * sin - 2 * spin, -2, 2))]
    shortfall = 15 * (1 - cos) - spin**2 / 2
    return [float(np.clip(shortfall * spin, -1, 1))]
