// Package inplace grows a slice by an element that the caller then fills in where it lies.
//
// Appending a composite literal builds it on the stack and then copies it. On a path that
// runs for every command, the processor stalls on that copy for longer than the rest takes.
package inplace

// Append adds a zero element to a slice, and returns it.
func Append[T any](s *[]T) *T {
	var zero T
	*s = append(*s, zero)
	return &(*s)[len(*s)-1]
}
