package codec

import (
	"errors"

	"github.com/rafthost/raft-host/shard"
)

// An Op is what a request asks of a replica.
type Op uint8

// The operations, with the fields that each uses.
const (
	OpWrite      Op = iota + 1 // Command; Index: the application's version that the caller knows to be agreed
	OpRead                     // Data: a query, for the leader to confirm and answer
	OpReadStale                // Data: a query, for any replica
	OpReadIndex                // asks the leader for an index at which to read
	OpReadAt                   // Data: a query, to answer once Index is applied
	OpStatus                   // asks for the leader's view; but see StatusOfAnyReplica
	OpChange                   // Data: an encoded shard.Change
	OpFinish                   // leaves a held joint configuration; Index, unless zero, is that configuration's
	OpCancel                   // gives up a change in catch-up; Index likewise
	OpTransfer                 // Index: the host that is to lead
	OpChecksum                 // appends a checksum entry
	OpChecksumAt               // Index: the checksum entry whose hash is wanted
	OpSplit                    // Data: an encoded split
	OpFields                   // from level 2: asks a replica for the fields of its typed commands
)

// Mutates reports whether the operation has an effect that a caller would need
// to know may have happened.
func (o Op) Mutates() bool {
	return o == OpWrite || o == OpChange || o == OpFinish || o == OpCancel || o == OpSplit
}

// NeedsMachine reports whether the answer waits for the state machine.
func (o Op) NeedsMachine() bool {
	return o == OpWrite || o == OpRead || o == OpReadStale || o == OpReadAt || o == OpSplit
}

// A Caller is where a reply goes: one attempt, by one host.
type Caller struct {
	Host  shard.HostID
	Token uint64
}

// A Request is one attempt at a call.
type Request struct {
	Shard  shard.ID
	Caller Caller
	Op     Op
	// Relay asks a host that is not the leader to pass the request on.
	Relay bool
	Index uint64
	Command
	// Arrived is when the request reached this host, if that is known. It is not sent.
	Arrived int64
}

// A Reply answers a Request.
type Reply struct {
	Shard  shard.ID
	Caller Caller
	Code   Code
	// Index is a committed index of the shard. For a request that appended an
	// entry it is that entry's.
	Index uint64
	// Leader is where to try next, after CodeNotLeader.
	Leader shard.HostID
	// Data is the result, or the text of a refusal. With CodeNotLeader a text says
	// that there is no quorum, with CodeNotYet that the state machine is stuck, and
	// with CodeNotHere why the replica has failed.
	Data []byte
}

// A Code is the outcome of an attempt.
type Code uint8

// The outcomes. Those from CodeUnknown to CodeOutOfOrder call for another attempt, and of
// them only CodeUnknown leaves open whether this one took effect. CodeExpired calls for
// one only if no earlier attempt can have run. The rest end the call.
const (
	CodeOK         Code = iota
	CodeUnknown         // the leader lost its place before the entry was applied
	CodeNotLeader       // try Leader, if set
	CodeNotHere         // the host has no working replica
	CodeNotYet          // try again shortly
	CodeBusy            // a budget is spent
	CodeOutOfOrder      // the write before this one has not run
	CodeExpired         // the write is older than the table of results
	CodeGone            // the shard was removed
	CodeResultTooLarge
	CodeQuery
	CodeNoVoters
	CodeInvalidChange
	CodeChangeUnderWay
	CodeMembershipChanged
	CodeWrongPhase
	CodeRefused  // for a cause that only the text gives
	CodeRejected // the state machine refused a split
	CodeFields   // answers OpFields: Leader is the host that answers, Index its boot count, and Data the fields
)

var causes = [...]error{
	CodeGone:              shard.ErrNotFound,
	CodeResultTooLarge:    shard.ErrTooLarge,
	CodeQuery:             shard.ErrQuery,
	CodeNoVoters:          shard.ErrNoVoters,
	CodeInvalidChange:     shard.ErrInvalidChange,
	CodeChangeUnderWay:    shard.ErrChangeUnderWay,
	CodeMembershipChanged: shard.ErrMembershipChanged,
	CodeWrongPhase:        shard.ErrWrongPhase,
	CodeRejected:          shard.ErrRejected,
}

// Refusal returns the reply that carries an error to the caller.
func Refusal(err error) Reply {
	r := Reply{Code: CodeRefused, Data: []byte(err.Error())}
	for code, cause := range causes {
		if cause != nil && errors.Is(err, cause) {
			r.Code = Code(code)
		}
	}
	return r
}

// Err returns the error that a Refusal was made from.
func (r *Reply) Err() error {
	e := &RemoteError{Text: string(r.Data)}
	if r.Code == CodeRejected {
		e.Cause = shard.Rejection(e.Text) // so that the state machine's own constant matches
	} else if int(r.Code) < len(causes) {
		e.Cause = causes[r.Code]
	}
	return e
}

// A RemoteError is an error whose text was written elsewhere.
type RemoteError struct {
	Text  string
	Cause error
}

// Error returns the text.
func (e *RemoteError) Error() string { return e.Text }

// Unwrap returns the cause.
func (e *RemoteError) Unwrap() error { return e.Cause }
