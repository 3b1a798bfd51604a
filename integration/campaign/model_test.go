// Package campaign throws random faults at five real processes, and checks that
// what their clients saw is linearizable. docs/testing.md has the commands.
package campaign

import (
	"fmt"

	"github.com/anishathalye/porcupine"
)

// A verb is what a client asks of a key.
type verb string

const (
	read      verb = "read"
	swap      verb = "conditional write"
	increment verb = "increment"
	remove    verb = "delete"
)

var verbs = []verb{read, swap, increment, remove}

type request struct {
	verb verb
	key  string
	// n is the value of a swap, or what an increment adds.
	n int64
	// ifVersion is a swap's condition: zero, or a version that an earlier reply gave.
	ifVersion uint64
}

// A reply gives a key's value and version after a request. An absent key's are zero.
type reply struct {
	// unknown means that the write may take effect at any later time, or never.
	unknown bool
	// refused means that a swap's condition failed, or a delete found nothing.
	refused bool
	value   int64
	version uint64
}

// A register is the model of one key.
type register struct {
	present bool
	value   int64
	// version is the highest that any reply gave. While unseen, the key's own is
	// some higher one.
	version uint64
	unseen  bool
}

// show reports whether the key can have a version, and takes it for its own.
func (r register) show(version uint64) (bool, register) {
	switch {
	case !r.present:
		return version == 0, r
	case r.unseen:
		return version > r.version, register{present: true, value: r.value, version: version}
	}
	return version == r.version, r
}

func (r register) holds(version uint64) bool {
	if !r.present {
		return version == 0
	}
	return !r.unseen && r.version == version
}

func (r register) set(value int64) register {
	return register{present: true, value: value, version: r.version, unseen: true}
}

// step lets an unknown write take effect wherever it is placed. Its reply comes
// after all others, so the checker can also place it last, where nobody sees it.
func (r register) step(in request, out reply) (bool, register) {
	refused := in.verb == swap && !r.holds(in.ifVersion) || in.verb == remove && !r.present
	switch {
	case refused:
	case in.verb == swap:
		r = r.set(in.n)
	case in.verb == increment:
		r = r.set(r.value + in.n)
	case in.verb == remove:
		r = register{version: r.version}
	}
	if out.unknown {
		return true, r
	}
	ok, r := r.show(out.version)
	hasValue := in.verb == read || in.verb == increment
	return ok && out.refused == refused && (!hasValue || out.value == r.value), r
}

// model is for the operations on one key.
var model = porcupine.Model{
	Init: func() any { return register{} },
	Step: func(state, in, out any) (bool, any) { return state.(register).step(in.(request), out.(reply)) },
	DescribeOperation: func(in, out any) string {
		return fmt.Sprintf("%v → %v", in, out)
	},
	DescribeState: func(state any) string { return fmt.Sprintf("%+v", state) },
}

func (in request) String() string {
	switch in.verb {
	case swap:
		return fmt.Sprintf("%s = %d if v%d", in.key, in.n, in.ifVersion)
	case increment:
		return fmt.Sprintf("%s += %d", in.key, in.n)
	}
	return fmt.Sprint(in.verb, " ", in.key)
}

func (out reply) String() string {
	switch {
	case out.unknown:
		return "unknown"
	case out.refused:
		return fmt.Sprintf("refused at v%d", out.version)
	}
	return fmt.Sprintf("%d v%d", out.value, out.version)
}
