// Move a point or a box within bounds.

export const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
