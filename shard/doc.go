// Package shard is the contract between a host and the state machines that it
// replicates, and the vocabulary of identities, members and errors.
//
// Most applications write a struct with an Apply and a Query method over their own
// types, and make a [Kind] of it with [InMemory], [Custom] or [OnDisk]. Beneath
// those lie [StateMachine] and [Durable], which work on batches of raw bytes.
//
// Every replica applies the same commands in the same order, and must reach the
// same state. Package shardtest checks that a state machine does.
package shard
