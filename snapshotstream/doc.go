// Package snapshotstream carries a snapshot of any size from a writer on one
// host to a reader on another, over any io.ReadWriteCloser.
//
// The snapshot is written once and read once. It travels in checksummed chunks
// under an end-to-end digest, and each side holds at most 4 MiB of it. When a
// connection breaks or a chunk is damaged, the sender dials again and resumes
// from the last good chunk, unnoticed by the writer and the reader.
//
// A host has one [Sender] and one [Receiver], whose limits on rate and
// concurrency cover all of its transfers.
package snapshotstream
