// Package prefetch asks the processor to load memory into its cache, and does not wait.
//
// A load that misses the cache stalls for about as long as a dozen that miss it together.
// So code that will visit many scattered objects first asks for a group of them at once.
// A prefetch reads nothing as far as the program can tell, so its target may be nil, or
// belong to another goroutine.
package prefetch

import "unsafe"

// Value prefetches all of *p.
func Value[T any](p *T) {
	if p != nil {
		lines(uintptr(unsafe.Pointer(p)), unsafe.Sizeof(*p))
	}
}

// At prefetches the element at an index of a slice's array, if the array has one.
func At[T any](s []T, i int) {
	if i < cap(s) {
		Value(&s[:cap(s)][i])
	}
}

// Slice prefetches the start of a slice, up to a size from which the processor goes on by itself.
func Slice[T any](s []T) {
	const mostBytes = 512
	if len(s) > 0 {
		lines(uintptr(unsafe.Pointer(&s[0])), min(uintptr(len(s))*unsafe.Sizeof(s[0]), mostBytes))
	}
}
