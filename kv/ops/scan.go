package ops

// An Entry is a key and what it holds.
type Entry struct {
	// Key is the key, and Value its value.
	Key, Value []byte
	// Version rises with every change to the key.
	Version uint64
	// Expires is the expiry in Unix milliseconds, or zero.
	Expires int64
}

// A Scan asks for one page of the keys that have a prefix, in bytewise order.
type Scan struct {
	// Prefix is what the keys start with. If it holds a whole {tag}, only that
	// tag's slot is read.
	Prefix []byte
	// From leaves out the keys before it. Set it to the last page's Next.
	From []byte
	// Limit is the most entries to return. The default is 1,000, and more than
	// [MaxPageEntries] counts as that.
	Limit int
	// KeysOnly leaves out the values.
	KeysOnly bool
	// Stale reads the nearest replicas as they are.
	Stale bool
	// FirstSlot and SlotCount, unless the latter is zero, leave out other slots.
	FirstSlot, SlotCount int
}

// A Page is part of a scan's answer.
type Page struct {
	// Entries are in order. There may be fewer than the limit, even none, on a
	// page that is not the last.
	Entries []Entry
	// Next is the From of the next page. It is empty on the last.
	Next []byte
}
