// Package sets works on short slices of distinct IDs, whose order means nothing.
package sets

import "slices"

// Equal reports whether a and b have the same elements.
func Equal[T comparable](a, b []T) bool {
	return len(a) == len(b) && !slices.ContainsFunc(a, func(x T) bool { return !slices.Contains(b, x) })
}

// Without returns a copy of set that lacks x.
func Without[T comparable](set []T, x T) []T {
	return slices.DeleteFunc(slices.Clone(set), func(y T) bool { return y == x })
}

// Convert returns a copy of the IDs with another type, or nil if there are none.
func Convert[To, From ~uint64](from []From) []To {
	to := slices.Grow([]To(nil), len(from))
	for _, n := range from {
		to = append(to, To(n))
	}
	return to
}
