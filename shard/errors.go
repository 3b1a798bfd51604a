package shard

import (
	"errors"
	"fmt"
)

// ErrOutcomeUnknown is part of every error after which a write may have taken
// effect, or may yet. After any other error it certainly did not.
var ErrOutcomeUnknown = errors.New("outcome unknown")

// Causes for which a request fails. Test for them with [errors.Is].
var (
	// ErrBusy means that a queue is at its bound. Try again later.
	ErrBusy = errors.New("too many requests in flight")
	// ErrTooLarge means that a command, query or result is over [MaxCommandBytes].
	ErrTooLarge = errors.New("too large")
	// ErrNoLeader means that no leader was found in time.
	ErrNoLeader = errors.New("no leader")
	// ErrNoQuorum means that too few of the shard's voters are reachable. The text
	// names those that are missing.
	ErrNoQuorum = errors.New("no quorum")
	// ErrStuck means that a call into the state machine has not returned. The text
	// names the method and the hosts.
	ErrStuck = errors.New("the state machine is stuck")
	// ErrReplicaFailed means that a replica has stopped, as it does when its state
	// machine panics. The text names the hosts and the cause.
	ErrReplicaFailed = errors.New("the replica has failed")
	// ErrNotFound means that no reachable host has the shard.
	ErrNotFound = errors.New("shard not found")
	// ErrClosed means that the host was closed, or stopped by a disk fault.
	ErrClosed = errors.New("host closed")
	// ErrNeedsUpgrade means that the request needs a level, or a version of the
	// application, that the cluster has not yet agreed on.
	ErrNeedsUpgrade = errors.New("the cluster is not upgraded: run the new release on every host, and then `upgrade finish`")
	// ErrQuery means that the state machine's Query returned an error, whose
	// text follows.
	ErrQuery = errors.New("query failed")
)

// ErrIDTaken refuses to create a shard, or to split one off, under an ID that stands
// for another shard or for one that was removed.
var ErrIDTaken = errors.New("the ID is taken")

// ErrBadExport refuses to import a stream that is not a shard's export, is damaged or cut
// short, or has the format of a later release.
var ErrBadExport = errors.New("not a valid export")

// ErrDataLoss refuses to force a shard unless the caller accepts that writes may be lost.
var ErrDataLoss = errors.New("acknowledged writes may be lost, and that was not accepted")

// Causes for which a change of members or of leader is refused.
var (
	// ErrNoVoters refuses a change to an empty set of voters.
	ErrNoVoters = errors.New("a shard needs at least one voter")
	// ErrUnknownHost refuses a host that is not in the cluster.
	ErrUnknownHost = errors.New("unknown host")
	// ErrInvalidChange refuses a change that names a host twice or too many
	// hosts, or a leader that is not a voter.
	ErrInvalidChange = errors.New("invalid change")
	// ErrChangeUnderWay refuses a second change. The text names the first.
	ErrChangeUnderWay = errors.New("another change is under way")
	// ErrMembershipChanged refuses a change whose IfIndex is out of date, and
	// ends the wait for a change that was cancelled or superseded.
	ErrMembershipChanged = errors.New("membership has changed")
	// ErrWrongPhase refuses to finish a change that is not held joint, or to
	// cancel one that has left catch-up.
	ErrWrongPhase = errors.New("wrong phase")
)

// An ExpiredError refuses a write whose [RequestID] is older than the shard's
// memory of results. This attempt did not run, but an earlier one may have, so
// it is an [ErrOutcomeUnknown]. A caller that made no earlier attempt may send
// the write again with Since set to Index.
type ExpiredError struct {
	// Index is a recent log index of the shard.
	Index uint64
}

// Error describes the refusal.
func (e *ExpiredError) Error() string {
	return fmt.Sprintf("%v: the shard no longer remembers requests this old (now at index %d)", ErrOutcomeUnknown, e.Index)
}

// Unwrap returns [ErrOutcomeUnknown].
func (e *ExpiredError) Unwrap() error { return ErrOutcomeUnknown }
