//go:build !cgo

package daemon

// storeAllocatesInC is whether Pebble keeps its cache and memtables outside the Go heap.
const storeAllocatesInC = false
