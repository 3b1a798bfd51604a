// Package txnfmt has the messages between the coordinator of a transaction across shards and its
// participants. docs/architecture.md describes the protocol.
//
// A command is a prefix and any number of requests, and its result has a reply for each. A query
// has one request. Numbers are uvarints, and bytes follow their length.
package txnfmt

import (
	"cmp"
	"encoding/binary"

	"github.com/rafthost/raft-host/internal/base/cursor"
)

// prefix begins every command, query and result. Its first byte is not MessagePack, so no typed
// request can have it.
const prefix = "\xc1txn\x00"

const (
	// MaxParts is how many parts a transaction may have.
	MaxParts = 1 << 14
	// MaxKeptBytes is the size of the results that are kept for a retry.
	MaxKeptBytes = 1 << 20
)

// Is reports whether a command, a query or a result is of this protocol.
func Is(data []byte) bool { return len(data) >= len(prefix) && string(data[:len(prefix)]) == prefix }

// Begin returns the start of a command, a query or a result, with room for so many more bytes.
func Begin(room int) []byte { return append(make([]byte, 0, len(prefix)+room), prefix...) }

// An ID names a transaction through all its attempts. Of two that want a lock, the older goes first.
type ID struct {
	// Born is when it began, in microseconds, and Nonce is random.
	Born, Nonce uint64
}

// Compare puts the older first.
func (id ID) Compare(other ID) int {
	return cmp.Or(cmp.Compare(id.Born, other.Born), cmp.Compare(id.Nonce, other.Nonce))
}

// Reservation names the place in the queues that was reserved for the transaction, if there is one.
// No transaction that votes has such an ID.
func (id ID) Reservation() ID { return ID{Born: id.Born} }

// An Attempt is one try at collecting a transaction's votes.
type Attempt struct {
	ID
	// Time rises with each attempt. It is in microseconds, but no safety rule needs it to be right.
	Time uint64
}

// An Op is what a request asks of a shard.
type Op uint8

// The commands that have a [Proposal].
const (
	// Prepare asks for a vote.
	Prepare Op = iota + 1
	// Hold takes locks without a vote, so the shard may give them up by itself.
	Hold
	// Upgrade is Prepare for an attempt that has a Hold.
	Upgrade
	// Run commits at once a transaction that has no other shard.
	Run
	// Reserve only takes a place in the queues for the locks, and keeps it when its turn has come.
	Reserve
	// Refuse records for the caller's retries that the transaction was refused.
	Refuse
)

// The other commands.
const (
	// Commit applies a prepared attempt, and remembers that until Forget.
	Commit Op = iota + 16
	// Abort drops an attempt, or an earlier one, unless it has committed.
	Abort
	// Yield is Abort, except that the transaction keeps its place in the queue for its locks.
	Yield
	// Forget drops a committed attempt, once every shard has committed it.
	Forget
	// Inquire asks for a vote that was given. A shard that has not voted then never will.
	Inquire
	// Renew keeps a Hold alive, and Release ends it. Both report whether it has lasted.
	Renew
	Release
	// Drop ends a Hold or a place in a queue, unless that has changed since UpTo.
	Drop
)

// The queries.
const (
	// Probe asks whether a transaction that waits could now get its locks.
	Probe Op = iota + 32
	// List describes the records that last changed after After, and by UpTo.
	List
	// Votes is List of all the votes, without their keys.
	Votes
)

// A Request is one step of one attempt, at one shard.
type Request struct {
	Op Op
	Attempt
	// First and Last are the keys that the request is about. A shard that lacks either does nothing.
	First, Last string
	Proposal    *Proposal
	// Results are those of the whole transaction, in a Commit or a Refuse to its home.
	Results []Result
	// After and UpTo are numbers of the shard's commands.
	After, UpTo uint64
	// Host is to be told when the turn of a transaction comes, if the request gives it a place in a queue.
	Host uint64
}

// A Proposal is the parts of a transaction that one shard owns.
type Proposal struct {
	Parts []Part
	// Total is how many parts the transaction has, and Home is the key of its first.
	Total int
	Home  string
	// Keep has the shard keep its results with its vote.
	Keep bool
	// ResultBytes is the most that the results may come to.
	ResultBytes int
	// Keys are those of all the parts. Only the home is given them and the Caller.
	Keys   []string
	Caller Caller
}

// A Part is a command for the owner of a key. With no command it only locks the key, or with
// Range the keys from there up to End.
type Part struct {
	Index    int
	Key, End string
	Range    bool
	Command  []byte
}

// A Caller is a shard.RequestID.
type Caller struct{ Client, Seq, Floor, Since uint64 }

// AppendNumbers appends uvarints.
func AppendNumbers(b []byte, numbers ...uint64) []byte {
	for _, n := range numbers {
		b = binary.AppendUvarint(b, n)
	}
	return b
}

// AppendBytes appends data after its length.
func AppendBytes[T string | []byte](b []byte, data T) []byte {
	return append(binary.AppendUvarint(b, uint64(len(data))), data...)
}

// AppendStrings appends a list.
func AppendStrings(b []byte, list []string) []byte {
	b = AppendNumbers(b, uint64(len(list)))
	for _, s := range list {
		b = AppendBytes(b, s)
	}
	return b
}

// Flag is 1 for true.
func Flag(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}

// Append appends the attempt.
func (a Attempt) Append(b []byte) []byte {
	return AppendNumbers(binary.LittleEndian.AppendUint64(AppendNumbers(b, a.Born), a.Nonce), a.Time-a.Born)
}

// Append appends the caller.
func (c Caller) Append(b []byte) []byte { return AppendNumbers(b, c.Client, c.Seq, c.Floor, c.Since) }

// Append appends the request.
func (q *Request) Append(b []byte) []byte {
	b = AppendBytes(AppendBytes(q.Attempt.Append(append(b, byte(q.Op))), q.First), q.Last)
	b = AppendNumbers(AppendResults(b, q.Results), q.After, q.UpTo, q.Host)
	if q.Op > Refuse {
		return b
	}
	p := q.Proposal
	b = AppendNumbers(b, uint64(p.Total), Flag(p.Keep), uint64(p.ResultBytes), uint64(len(p.Parts)))
	for _, part := range p.Parts {
		b = AppendNumbers(b, uint64(part.Index), Flag(part.Range))
		b = AppendBytes(AppendBytes(AppendBytes(b, part.Key), part.End), part.Command)
	}
	return p.Caller.Append(AppendStrings(AppendBytes(b, p.Home), p.Keys))
}

// A Reader decodes. After its first error it gives zeros. The bytes that it returns are part of its input.
type Reader struct{ cursor.Cursor }

// NewReader reads what follows the prefix.
func NewReader(data []byte) Reader {
	if !Is(data) {
		var r Reader
		r.Fail(cursor.ErrMalformed)
		return r
	}
	return Reader{cursor.New(data[len(prefix):])}
}

// Text reads a string.
func (r *Reader) Text() string { return string(r.Bytes()) }

// Flag reads a flag.
func (r *Reader) Flag() bool { return r.Uint() != 0 }

// Int reads a number that must be small.
func (r *Reader) Int() int {
	n := r.Uint()
	if n >= 1<<31 {
		r.Fail(cursor.ErrMalformed)
		return 0
	}
	return int(n)
}

// Count reads the length of a list, each of whose items takes some bytes.
func (r *Reader) Count() int {
	n := r.Int()
	if n > len(r.Unread()) {
		r.Fail(cursor.ErrMalformed)
		return 0
	}
	return n
}

// Strings reads a list.
func (r *Reader) Strings() (list []string) {
	for range r.Count() {
		list = append(list, r.Text())
	}
	return list
}

// Attempt reads an attempt.
func (r *Reader) Attempt() Attempt {
	id := ID{r.Uint(), r.Fixed()}
	return Attempt{id, id.Born + r.Uint()}
}

// Caller reads a caller.
func (r *Reader) Caller() Caller { return Caller{r.Uint(), r.Uint(), r.Uint(), r.Uint()} }

// Request reads a request.
func (r *Reader) Request() Request {
	q := Request{Op: Op(r.Uint()), Attempt: r.Attempt(), First: r.Text(), Last: r.Text(), Results: r.Results(), After: r.Uint(), UpTo: r.Uint(), Host: r.Uint()}
	if q.Op > Refuse {
		return q
	}
	p := &Proposal{Total: r.Int(), Keep: r.Flag(), ResultBytes: r.Int(), Parts: make([]Part, r.Count())}
	for i := range p.Parts {
		p.Parts[i] = Part{Index: r.Int(), Range: r.Flag(), Key: r.Text(), End: r.Text(), Command: r.Bytes()}
	}
	p.Home, p.Keys, p.Caller = r.Text(), r.Strings(), r.Caller()
	q.Proposal = p
	return q
}
