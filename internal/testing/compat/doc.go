// Package compat tests that the files which each release wrote can still be read.
//
// Every zip file in testdata holds the data directories of a stopped cluster, a
// backup of it, and what they should contain. Those in testdata/application hold
// what needs level 2. A fixture is never changed. When a stored format changes,
// add one of each:
//
//	go test ./internal/testing/compat -run TestWriteFixture -write format-3
//
// The zip files in testdata/daemon were written by a released binary, with make.sh.
package compat
