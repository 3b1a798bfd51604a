package shard

import "github.com/rafthost/raft-host/internal/base/txnfmt"

// A Transactor is [CustomLogic] or [DurableLogic] that takes part in transactions across shards,
// by the contract of package multishard. It is given the requests for its participant, which are
// not of its own types. It must not be a [Batcher].
type Transactor[C, R any] interface {
	ApplyTransaction(command []byte, at Stamp, run PartRunner[C, R]) (result []byte, err error)
	QueryTransaction(query []byte) (answer []byte, err error)
}

// A PartRunner decodes the command of a transaction's part, passes it to apply, and encodes the
// result or the rejection. Any other error must stop the replica.
type PartRunner[C, R any] func(command []byte, apply func(C) (R, error)) (result []byte, rejected bool, err error)

// transactorFor returns nil unless a request is for the logic's participant.
func (m *typed[C, R, Q, A]) transactorFor(request []byte) Transactor[C, R] {
	if !txnfmt.Is(request) {
		return nil
	}
	t, _ := m.CustomLogic.(Transactor[C, R])
	return t
}

func (m *typed[C, R, Q, A]) runPart(data []byte, apply func(C) (R, error)) (result []byte, rejected bool, err error) {
	var command C
	if rejection, fault := m.commands.read(data, &command); fault != nil {
		return nil, false, fault
	} else if rejection != nil {
		return encodeRejection(rejection), true, nil
	}
	value, err := apply(command)
	if result, err = encodeOutcome(value, err, m.infallible); err != nil {
		return nil, false, err
	}
	return result, result[0] == replyRejection, nil
}
