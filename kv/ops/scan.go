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

// A Range is the keys that have a prefix, and lie between two bounds. The zero value
// is every key.
type Range struct {
	// Prefix is what the keys start with.
	Prefix []byte
	// From leaves out the keys before it. End, unless empty, leaves out itself and
	// the keys after it.
	From, End []byte
}

// IsZero reports whether the range has neither a prefix nor a bound.
func (r Range) IsZero() bool { return len(r.Prefix)+len(r.From)+len(r.End) == 0 }

// Scan returns the scan of the range's first page.
func (r Range) Scan() Scan { return Scan{Prefix: r.Prefix, From: r.From, End: r.End} }

// A Scan asks for one page of the keys of a [Range], in bytewise order.
type Scan struct {
	// Prefix is what the keys start with. If it holds a whole {tag}, only that
	// tag's slot is read.
	Prefix []byte
	// From leaves out the keys before it.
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
	// End, unless empty, leaves out itself and the keys after it.
	End []byte
	// Reverse lists the same keys from the last to the first.
	Reverse bool
	// Bare is KeysOnly that leaves out versions and expiries too. It is the cheapest
	// kind of scan.
	Bare bool
}

// Advance makes the scan ask for the page after the given one, if there is one.
func (s *Scan) Advance(page Page) (more bool) {
	switch {
	case len(page.Next) == 0:
		return false
	case s.Reverse:
		s.End = page.Next
	default:
		s.From = page.Next
	}
	return true
}

// A Page is part of a scan's answer.
type Page struct {
	// Entries are in order. There may be fewer than the limit, even none, on a
	// page that is not the last.
	Entries []Entry
	// Next is the From of the next page, or with Reverse its End. It is empty on
	// the last. [Scan.Advance] puts it in its place.
	Next []byte
}
