// Package shardtest checks that a state machine keeps the contract of package shard.
//
// [Check] needs no host. It runs several copies of the machine through the same
// random commands, in the different ways that hosts would, and compares them.
package shardtest
