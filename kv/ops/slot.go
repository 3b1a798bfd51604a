package ops

import "bytes"

// Slots is the number of slots over which keys are spread.
const Slots = 16384

// Slot returns a key's slot as Redis Cluster does: the CRC16 of the key, or of
// its tag if it has one, modulo [Slots]. The tag is what stands between the
// first '{' and the next '}', unless that is nothing.
func Slot(key []byte) int {
	if tag := Tag(key); tag != nil {
		key = tag
	}
	var crc uint16
	for _, b := range key {
		crc = crc<<8 ^ crcTable[byte(crc>>8)^b]
	}
	return int(crc % Slots)
}

// Tag returns a key's tag, or nil. Every key that starts with a tagged prefix
// has the prefix's tag.
func Tag(key []byte) []byte {
	_, rest, _ := bytes.Cut(key, []byte("{"))
	if tag, _, closed := bytes.Cut(rest, []byte("}")); closed && len(tag) > 0 {
		return tag
	}
	return nil
}

// crcTable is for CRC-16/XMODEM.
var crcTable = func() (table [256]uint16) {
	for i := range table {
		crc := uint16(i) << 8
		for range 8 {
			crc = crc<<1 ^ 0x1021*(crc>>15)
		}
		table[i] = crc
	}
	return table
}()

// SlotKey returns the key by which a router finds a slot, from 0 to [Slots].
// It is also what the slot's stored keys start with.
func SlotKey(slot int) string { return slotKeys[3*slot:][:3] }

var slotKeys = func() string {
	keys := make([]byte, 0, 3*(Slots+1))
	for slot := range Slots + 1 {
		keys = append(keys, 'd', byte(slot>>8), byte(slot))
	}
	return string(keys)
}()

// SlotSpan returns the first and last slot of a router's range of the store.
func SlotSpan(start, end string) (first, last int) {
	first, last = 0, Slots-1
	if len(start) == 3 {
		first = int(start[1])<<8 | int(start[2])
	}
	if len(end) == 3 {
		last = (int(end[1])<<8 | int(end[2])) - 1
	}
	return first, last
}
