package ops

import "time"

// A Kind is what an [Op] does. The numbers never change.
type Kind uint8

// The kinds that read.
const (
	// Get returns the value.
	Get Kind = iota + 1
	// Stat returns everything about a key but its value.
	Stat
	// GetRange returns the value's bytes from N to End, both included. Negative
	// positions count from the value's end.
	GetRange
	// Watch returns in N a token for an [Unchanged] guard.
	Watch
)

// The kinds that write.
const (
	// Put sets the value and the expiry.
	Put Kind = iota + 16
	// Delete removes the key.
	Delete
	// Increment adds N to a decimal value, or to zero, and returns the sum in N.
	Increment
	// Append adds Value to the end of the value.
	Append
	// SetRange writes Value at offset N, after filling any gap with zeros.
	SetRange
	// Expire sets, or with [Never] removes, an existing key's expiry.
	Expire

	// The kinds from here on need a cluster at level 2. Below that, the error is
	// shard.ErrNeedsUpgrade.

	// Copy gives the key the value and the expiry of the key that Value names.
	// If that key is absent, it does nothing.
	Copy
	// SetBit sets bit N, counted from the highest of the first byte, after filling
	// any gap with zeros. It returns in N what the bit was.
	SetBit
	// ClearBit is like SetBit, but clears the bit.
	ClearBit
	// IncrementFloat adds the number that Value spells to the key's, or to zero,
	// as Redis's INCRBYFLOAT does. Without Return, it returns the sum in Value.
	IncrementFloat
	// Renew is Expire, except that the key keeps its version and watchers get no
	// event. It keeps a lock or a registration alive.
	Renew
)

// Writes reports whether the kind can change a key.
func (k Kind) Writes() bool { return k >= Put }

// An Op is one step of a transaction.
type Op struct {
	// Kind is what it does.
	Kind Kind
	// If skips a write, without an error, unless all its conditions hold.
	If Condition
	// Return has a write return the value from before it, skipped or not.
	Return bool
	// Key is the key, which may be empty.
	Key []byte
	// Value is for Put, Append, SetRange, Copy and IncrementFloat.
	Value []byte
	// N and End are as the Kind says.
	N, End int64
	// Expiry is for Put, Expire and Renew. The other kinds keep the key's expiry.
	Expiry Expiry
}

// A Condition is a set of tests on a key.
type Condition uint8

// The conditions. To IfLater and IfEarlier, no expiry is later than any.
const (
	// IfAbsent holds when the key does not exist.
	IfAbsent Condition = 1 << iota
	// IfPresent holds when the key exists.
	IfPresent
	// IfNoExpiry holds when the key has no expiry.
	IfNoExpiry
	// IfExpiry holds when the key has an expiry.
	IfExpiry
	// IfLater holds when the Op's expiry is after the key's.
	IfLater
	// IfEarlier holds when the Op's expiry is before the key's.
	IfEarlier
	// IfChained holds when all the conditions of the Op before held, or there is
	// none. That Op may be a read, whose conditions do nothing else. A chain
	// makes several writes depend on several keys without refusing the rest of
	// the transaction, as a guard would.
	IfChained
)

// An ExpiryMode says how to read an [Expiry].
type ExpiryMode uint8

// The modes.
const (
	// Never means no expiry.
	Never ExpiryMode = iota
	// Keep leaves the key's expiry as it is.
	Keep
	// Relative counts from the time at which the shard's leader takes the write.
	Relative
	// Absolute counts from the Unix epoch.
	Absolute
)

// An Expiry is when a key ceases to exist. The zero value is never. One that
// has already passed deletes the key.
type Expiry struct {
	// Mode says what Millis counts from.
	Mode ExpiryMode
	// Millis is in milliseconds.
	Millis int64
}

// After returns the expiry d after the write.
func After(d time.Duration) Expiry { return Expiry{Relative, d.Milliseconds()} }

// At returns the expiry at t.
func At(t time.Time) Expiry { return Expiry{Absolute, t.UnixMilli()} }

// A Result is what one [Op] found and did.
type Result struct {
	// Err is why the Op failed, in a Partial transaction, or zero.
	Err Refusal
	// Found reports that the key existed before the Op. A Put looks only if it
	// has If, Return or an Expiry; otherwise Found is false.
	Found bool
	// Changed reports that the Op wrote or deleted the key.
	Changed bool
	// Value is for Get, GetRange, IncrementFloat and Return.
	Value []byte
	// Version is the key's version after the Op, or zero if it is absent. Every
	// change but a Renew gives a key a version higher than any that it had before.
	Version uint64
	// N is the value's length after the Op, unless the Kind says otherwise.
	N int64
	// Expires is the key's expiry after the Op in Unix milliseconds, or zero.
	Expires int64
}
