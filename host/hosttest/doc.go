// Package hosttest runs a cluster in memory, for an application's own tests.
//
// The hosts are real. Only the network and the disk beneath their logs are not,
// so a test can cut links and cut the power. Inside [testing/synctest.Test],
// time-outs and elections take no real time.
package hosttest
