package main

import "runtime"

// heapRoomBytes is the least that a daemon allocates between two collections.
const heapRoomBytes = 32 << 20

// spaceCollections lasts until release is called. A host's live heap can be a few
// MiB, and Go would then collect many times a second under load. The bytes that
// stand in for a larger heap are never touched, so they take no memory.
func spaceCollections() (release func()) {
	room := make([]byte, heapRoomBytes)
	return func() { runtime.KeepAlive(room) }
}
