package kv

import (
	"bytes"

	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/kv/ops"
)

const regionSlots = 256

// Garbage is counted by slot for data, and in one counter for each of these prefixes.
var auxiliaryPrefixes = [...]byte{prefixIndex, prefixStamp, prefixExpiry, prefixHistory}

func garbageLayout() pebbledb.Layout {
	layout := pebbledb.Layout{Counter: counterOf, LastCounter: lastCounterOf}
	for slot := 0; slot < ops.Slots; slot += regionSlots {
		layout.Regions = append(layout.Regions, dataRegion(slot, slot+regionSlots-1))
	}
	for i, prefix := range auxiliaryPrefixes {
		keys := pebbledb.KeyRange{Start: string(prefix), End: string(prefix + 1)}
		layout.Regions = append(layout.Regions, pebbledb.Region{KeyRange: keys, First: ops.Slots + i, Last: ops.Slots + i})
	}
	return layout
}

func dataRegion(first, last int) pebbledb.Region {
	return pebbledb.Region{KeyRange: pebbledb.KeyRange{Start: ops.SlotKey(first), End: ops.SlotKey(last + 1)}, First: first, Last: last}
}

func counterOf(key []byte) (counter int, ok bool) {
	if key[0] == prefixData {
		return slotOf(key), true
	}
	i := bytes.IndexByte(auxiliaryPrefixes[:], key[0])
	return ops.Slots + i, i >= 0
}

func lastCounterOf(r pebbledb.KeyRange) int {
	if r.Start[0] == prefixData {
		return slotOf([]byte(r.End)) - 1
	}
	counter, _ := counterOf([]byte(r.Start))
	return counter
}
