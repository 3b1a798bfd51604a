package shard

import (
	"reflect"
	"time"
)

// A Stamp places a command in its shard's history. It is the same on every replica.
type Stamp struct {
	// Index and Time are those of [Command].
	Index uint64
	Time  time.Time
	// AppVersion is that of [Command]. Its tags keep a state that holds a Stamp
	// readable by hosts that do not know the field.
	AppVersion uint32 `codec:",omitempty" json:",omitempty"`
	// Number is that of [Command]: unlike Index, it is unique in the shard. It is left
	// out when a Stamp is encoded, so store it in a field of your own. It is zero for
	// an [InMemory] state that holds a whole Stamp.
	Number uint64 `codec:"-" json:"-"`
}

// holdsStamp reports whether a value of a type can contain a Stamp.
func holdsStamp(t reflect.Type, seen map[reflect.Type]bool) bool {
	if seen[t] {
		return false
	}
	seen[t] = true
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return holdsStamp(t.Elem(), seen)
	case reflect.Map:
		return holdsStamp(t.Key(), seen) || holdsStamp(t.Elem(), seen)
	case reflect.Struct:
		for field := range t.Fields() {
			if holdsStamp(field.Type, seen) {
				return true
			}
		}
	}
	return t.ConvertibleTo(reflect.TypeFor[Stamp]()) // a type may be defined as a Stamp
}
